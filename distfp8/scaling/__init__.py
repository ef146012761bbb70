"""Where scales come from: autocast, amax history and amax reduction."""
