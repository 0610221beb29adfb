"""The stages of a build: plain functions from folders to folders, the same in a Job and in the CLI."""
