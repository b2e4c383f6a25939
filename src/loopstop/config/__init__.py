"""The configuration: one optional TOML file, with the command line laid over it.

`schema` lists every setting, and `tables` and `values` check what was typed. `policies` layers the policies, `owners`
has teams and end users, and `upstreams` builds the upstreams from what `providers` knows. `loader` makes the `Config`
of `settings` from it all, and `source` keeps that current while the proxy runs. `spelling` writes a policy as TOML.
`network` has what all outgoing connections share, such as the environment's forward proxy and certificates.
`urls` has the proxy's own addresses, and `aws` finds the credentials that an upstream signs with.
"""

from loopstop.config.loader import load
from loopstop.config.settings import Config, ConfigError, EmbedderSettings, Options, Price, Upstream
from loopstop.config.source import ConfigSource

__all__ = ["Config", "ConfigError", "ConfigSource", "EmbedderSettings", "Options", "Price", "Upstream", "load"]
