"""What a job will need, worked out from its flags."""
