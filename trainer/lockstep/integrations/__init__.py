"""What makes a Hugging Face or a Lightning Trainer report its steps, and lose none."""
