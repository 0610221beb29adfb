"""The commands that look at a cluster. They run kubectl, so they honour whatever it honours."""
