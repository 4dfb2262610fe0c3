"""Generated programs: short Layers and the histories of their calls, with their truth, script and shrinker."""
