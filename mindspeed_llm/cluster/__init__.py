"""What the ranks of a job do together outside the model: agreeing, sharing files, and ending together."""
