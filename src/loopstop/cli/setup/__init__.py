"""`loopstop setup`. `agents` reads where Claude Code and Codex send their requests."""
