"""From a gated artifact to pods: placement, revisions and rollouts, as pure functions."""
