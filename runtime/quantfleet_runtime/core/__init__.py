"""What every layer shares. It knows no task, source, store or target, and must not need the build extra."""
