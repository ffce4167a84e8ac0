"""Puts boto3's errors into words that hold no secret.

A server's own message can quote the key and the signature, and the library's can quote a header or a program's output.
"""

from botocore import exceptions

UNANSWERED = (
    exceptions.ConnectionError,
    exceptions.ConnectionClosedError,
    exceptions.ReadTimeoutError,
    exceptions.ResponseStreamingError,
    exceptions.IncompleteReadError,
)
"""The network is at fault, and not the settings."""

_EXPIRED = "the credentials have expired; renew them"
_EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired"}


def cause_of(error: Exception, address: str) -> str:
    match error:
        case exceptions.ClientError():
            code = error.response.get("Error", {}).get("Code")
            return f"it answered {code} to {error.operation_name}" + f": {_EXPIRED}" * (code in _EXPIRED_CODES)
        case exceptions.NoCredentialsError() | exceptions.PartialCredentialsError():
            return "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        case RuntimeError() if "expired" in str(error):
            return _EXPIRED
        case exceptions.CredentialRetrievalError():
            return f"no credentials came from {error.kwargs['provider']}"
        case exceptions.SSLError():
            return f"TLS failed ({error.kwargs['error']}); AWS_CA_BUNDLE names further authorities"
        case exceptions.ResponseStreamingError() | exceptions.IncompleteReadError():
            return f"the answer from {address} broke off"
        case exceptions.FlexibleChecksumError():
            return f"what came from {address} does not match its checksum"
        case _ if isinstance(error, UNANSWERED):
            return f"there is no answer from {address}"
        case exceptions.ProfileNotFound() | exceptions.ConfigParseError() | exceptions.SSOError():
            return str(error)
        case OSError(filename=str(name)):
            return f"the AWS settings name {name}: {error.strerror}"
    return f"{type(error).__name__}; check the credentials, AWS_ENDPOINT_URL and the other AWS settings"
