"""Reading and writing files: prompts, checkpoints, images and run folders."""
