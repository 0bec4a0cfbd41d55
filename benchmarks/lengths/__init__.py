"""Text of uneven length under Hugging Face's Trainer."""
