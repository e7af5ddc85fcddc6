"""What `hopper` needs to multiply in FP8."""
