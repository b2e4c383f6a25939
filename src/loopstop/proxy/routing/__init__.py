"""Who is calling, and where the request goes with which key."""
