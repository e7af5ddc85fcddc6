"""The build of `hopper` for a few tiles with a long K."""
