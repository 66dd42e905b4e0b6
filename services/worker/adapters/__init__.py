"""LoRA adapters: from PEFT's files, through host memory, to slots on the device."""
