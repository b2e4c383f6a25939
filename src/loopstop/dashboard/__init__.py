"""The dashboard: `pages` and the JSON `api` under /loopstop, which `app` puts together.

Agents reach the same port, so `access` protects everything that shows or changes a run, with the admin `token`.
Handlers take `parameters`, and reach the proxy through `backend`. `render` fills the templates, `charts` works out
their drawings, and `errors` answers a request that fails.
"""
