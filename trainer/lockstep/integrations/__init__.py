"""One line that makes a Hugging Face or a Lightning Trainer lose no step."""
