"""Fine-tuning of Hugging Face models. The launcher imports only hub.py and packages.py."""
