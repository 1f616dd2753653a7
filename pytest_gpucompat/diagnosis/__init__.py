"""Why something failed: matching error texts, gathering facts, and follow-up experiments."""
