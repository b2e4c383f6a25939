"""Finds the AWS credentials that an upstream names. botocore's own chain would go on to sources that nobody named."""

from typing import Any

from loopstop.config.values import suggestion, text

ENVIRONMENT, PROFILE = "environment", "profile:"
VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")  # of the source "environment"

# Each source's providers, as botocore names them.
_WEB_IDENTITY = "assume-role-with-web-identity"
_PROVIDERS = {
    ENVIRONMENT: ("env",),
    "web-identity": (_WEB_IDENTITY,),
    "container": ("container-role",),
    "instance": ("iam-role",),
}
_OF_PROFILE = ("assume-role", _WEB_IDENTITY, "sso", "shared-credentials-file", "custom-process", "config-file")


def source(value: object) -> str:
    """Reads the setting."""
    named = text(value)
    if named not in _PROVIDERS and not (named.startswith(PROFILE) and named != PROFILE):
        raise ValueError(f"is no source of credentials; {suggestion(named, [*_PROVIDERS, f'{PROFILE}NAME'])}")
    return named


def credentials_in(source: str) -> Any:
    """botocore's `Credentials`, which renew themselves if their source can. Raises `ValueError`."""
    try:
        from botocore.credentials import CredentialResolver
        from botocore.session import Session
    except ImportError:
        raise ValueError('needs the "aws" extra; install loopstop with it') from None
    try:
        session = Session(profile=source.removeprefix(PROFILE) if source.startswith(PROFILE) else None)
        chain = session.get_component("credential_provider")
        providers = [chain.get_provider(name) for name in _PROVIDERS.get(source, _OF_PROFILE)]
        credentials = CredentialResolver(providers).load_credentials()
    except Exception as error:  # its text may quote what a credential process printed
        raise ValueError(f'the AWS credentials in "{source}" cannot be read: {type(error).__name__}') from None
    if credentials is None:
        raise ValueError(f'there are no AWS credentials in "{source}"')
    return credentials
