"""Reading event streams: `sse` splits them, `holding` decides what passes, and `bursts` reads many tokens at once."""
