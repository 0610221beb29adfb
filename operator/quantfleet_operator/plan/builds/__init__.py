"""From a spec to a gated artifact: which Job runs next, and what became of the last one."""
