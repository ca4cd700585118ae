"""TLS for the connection to the broker."""

import ssl

from crewwatch.config.model import Mqtt as Settings
from crewwatch.core.errors import UsageError

# OpenSSL 3's codes for the checks that VERIFY_X509_STRICT adds, such as 92 for a CA with no key usage.
_STRICT_CODES = range(78, 95)
_STRICT_ADVICE = (
    "Python 3.13 and later check certificates strictly, and home-made ones often fail. Make the CA again with "
    "`openssl req -x509 -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign`, "
    "and sign the broker's certificate with a subjectAltName and `authorityKeyIdentifier=keyid`"
)


def context_for(settings: Settings) -> ssl.SSLContext | None:
    """None if the URL asks for no TLS. Raises UsageError."""
    if settings.url is None or not settings.url.tls:
        if settings.ca_file or settings.cert_file:
            raise UsageError("mqtt.ca_file and mqtt.cert_file need a URL that begins with mqtts:// or wss://.")
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise _unusable("mqtt.ca_file", settings.ca_file, error) from None
    if settings.cert_file:
        try:
            # Without a password OpenSSL would ask the terminal for one.
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
        except OSError as error:
            raise _unusable("mqtt.cert_file and mqtt.key_file", settings.cert_file, error) from None
    return context


def strict_rejection(error: BaseException | None, context: ssl.SSLContext | None) -> str | None:
    """What is wrong and how to fix it, if strict checking is what rejected the broker's certificate."""
    if context is None or not context.verify_flags & ssl.VERIFY_X509_STRICT:
        return None
    if not isinstance(error, ssl.SSLCertVerificationError):
        return None
    if error.verify_code not in _STRICT_CODES:
        return None
    return f"certificate verify failed: {error.verify_message}. {_STRICT_ADVICE}"


def _unusable(keys: str, path: str | None, error: OSError) -> UsageError:
    return UsageError(f"{keys}: cannot use {path}: {error.strerror}. Give unencrypted PEM files.")
