"""Reading Hugging Face models."""
