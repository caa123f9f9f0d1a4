"""The credentials that obstore does not find by itself: AWS profiles, and Google's federated and impersonated ones."""

import datetime
import os
from pathlib import Path
from typing import TYPE_CHECKING

from shardax.errors import CheckpointError
from shardax.io.files.json_text import parse_json

if TYPE_CHECKING:
    import boto3
    from obstore.auth.google import GoogleCredentialProvider
    from obstore.store import S3Config, S3Credential

# obstore asks again five minutes before credentials expire, so it keeps these for one. botocore renews its own at
# least ten minutes before their end.
_AWS_LIFETIME = datetime.timedelta(minutes=6)
_DELEGATED = ("external_account", "external_account_authorized_user", "impersonated_service_account")
_GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_GOOGLE_KEYS = {
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SKIP_SIGNATURE",
}


class _AwsProfile:
    """Gives obstore the credentials of boto3's chain, and its `config`."""

    def __init__(self) -> None:
        session = self._new_session()
        region = aws_region() or session.region_name
        self.config: S3Config = {"region": region} if region else {}

    def __call__(self) -> "S3Credential":
        if not hasattr(self._credentials, "refresh_needed"):  # a login tool may have rewritten their file
            self._new_session()
        frozen = self._credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.datetime.now(datetime.UTC) + _AWS_LIFETIME,
        }

    def _new_session(self) -> "boto3.Session":
        """Starts a boto3 session and keeps its credentials."""
        import boto3
        from botocore.exceptions import BotoCoreError

        try:
            session = boto3.Session()
            self._credentials = session.get_credentials()
        except BotoCoreError as error:
            raise CheckpointError(f"The AWS profile gives no credentials: {error}") from error
        if self._credentials is None:
            raise CheckpointError(
                "There are no AWS credentials. Log in, or set AWS_PROFILE or AWS_ACCESS_KEY_ID, or for a public "
                "bucket AWS_SKIP_SIGNATURE=true."
            )
        return session


def aws_region() -> str | None:
    """Returns the region that the environment sets, which goes before a profile's."""
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")


def aws_provider() -> _AwsProfile | None:
    """Returns the provider of a profile's credentials, or None if obstore finds the credentials by itself."""
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    in_environment = os.environ.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}
    has_profiles = any(os.path.exists(os.path.expanduser(file)) for file in files)
    return _AwsProfile() if has_profiles and not in_environment else None


def delegated_google_credentials() -> str | None:
    """Returns the type of Google's default credentials, if they are federated or impersonated."""
    gcloud = Path(os.environ.get("CLOUDSDK_CONFIG", "~/.config/gcloud")).expanduser()
    default_file = gcloud / "application_default_credentials.json"
    file = Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or default_file)
    try:
        content = file.read_bytes()
    except OSError:
        return None
    kind = parse_json(content, str(file)).get("type")
    return kind if kind in _DELEGATED else None


def google_provider() -> "GoogleCredentialProvider | None":
    """Returns the provider of delegated credentials, or None if obstore finds the credentials by itself."""
    if os.environ.keys() & _GOOGLE_KEYS:
        return None
    kind = delegated_google_credentials()
    if kind is None:
        return None
    import google.auth
    from obstore.auth.google import GoogleCredentialProvider

    try:
        credentials, _ = google.auth.default(scopes=_GOOGLE_SCOPES)
    except google.auth.exceptions.GoogleAuthError as error:
        raise CheckpointError(
            f"Google's default credentials, of the type {kind!r}, do not work: {error}"
        ) from error
    return GoogleCredentialProvider(credentials)
