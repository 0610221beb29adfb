"""Why a Job or a server stopped. The reasons appear in status, so their names are API."""

from enum import Enum


class Cause(str, Enum):
    INVALID_SPEC = "InvalidSpec"
    SOURCE_NOT_FOUND = "SourceNotFound"
    SOURCE_DENIED = "SourceDenied"
    SOURCE_UNAVAILABLE = "SourceUnavailable"
    INVALID_DATA = "InvalidData"
    LIMIT_EXCEEDED = "LimitExceeded"
    TOO_FEW_SAMPLES = "TooFewSamples"
    LABELS_MISMATCHED = "LabelsMismatched"
    INVALID_MODEL = "InvalidModel"
    UNSUPPORTED_MODEL = "UnsupportedModel"
    UNSUPPORTED_OPTIONS = "UnsupportedOptions"
    EXPORT_FAILED = "ExportFailed"
    CALIBRATION_FAILED = "CalibrationFailed"
    QUANTIZATION_FAILED = "QuantizationFailed"
    GATE_FAILED = "GateFailed"
    TOOL_MISSING = "ToolMissing"
    COMPILE_FAILED = "CompileFailed"
    STORE_UNAVAILABLE = "StoreUnavailable"
    STORE_DENIED = "StoreDenied"
    ARTIFACT_NOT_FOUND = "ArtifactNotFound"
    ARTIFACT_REFUSED = "ArtifactRefused"
    DIGEST_MISMATCH = "DigestMismatch"
    SIGNATURE_REFUSED = "SignatureRefused"
    SIGNING_FAILED = "SigningFailed"
    UNKNOWN_FORMAT = "UnknownFormat"
    DEVICE_UNAVAILABLE = "DeviceUnavailable"
    SELF_CHECK_FAILED = "SelfCheckFailed"
    DISK_FULL = "DiskFull"
    INTERNAL_ERROR = "InternalError"

    @property
    def transient(self) -> bool:
        """Whether the same attempt may succeed later with nothing changed."""
        return self in (Cause.SOURCE_UNAVAILABLE, Cause.STORE_UNAVAILABLE, Cause.DISK_FULL)


class Failure(Exception):
    """An error for a user to read: what was wrong, where, and what to do. Never holds a credential."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)
        self.cause = cause
        self.message = message

    def __str__(self) -> str:
        return self.message
