"""Takes a trained adapter to where models are run: as files for a server, or merged into its base."""
