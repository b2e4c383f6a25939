"""The stdio transport: a `bridge` between our standard streams and those of a `child`, over `pipes`."""
