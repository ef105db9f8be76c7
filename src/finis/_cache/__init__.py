"""What the watches have shown, with this process's own writes laid over it."""
