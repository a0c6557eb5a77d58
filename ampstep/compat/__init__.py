"""What the package needs of torch, apex, the frameworks and the operating system, with all their private names."""
