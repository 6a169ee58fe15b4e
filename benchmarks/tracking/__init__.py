"""The regret benchmark: `ofw_auto` beside hand-tuned and projected methods, on drifting losses."""
