"""LoRA adapters by name. Behind the gateway there is only their content."""
