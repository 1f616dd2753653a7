"""Why something failed: causes as data, matching, facts and follow-up experiments."""
