"""Starting a job's processes and keeping them alive. Nothing here imports PyTorch until it is in a worker."""
