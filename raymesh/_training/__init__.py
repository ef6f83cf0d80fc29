"""`Batches`, and what the elastic trainers of Hugging Face and Lightning share."""
