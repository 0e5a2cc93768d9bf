"""Training: the dynamics and driver on states, the reader and tracker on latents."""
