"""`push`: sharing a policy on the Hugging Face Hub."""
