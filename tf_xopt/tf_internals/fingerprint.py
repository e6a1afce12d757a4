"""A SavedModel's fingerprint, as `tf.saved_model.save` computes it."""

from tensorflow.core.protobuf import fingerprint_pb2
from tensorflow.python.saved_model.pywrap_saved_model import fingerprinting


def fingerprint_of(folder: str) -> bytes | None:
    """The contents of `fingerprint.pb` for the binary graph and the checkpoint in a folder.

    None if TensorFlow cannot hash them, as when a saved function's name does not end in a number.
    """
    try:
        fingerprint = fingerprint_pb2.FingerprintDef.FromString(fingerprinting.CreateFingerprintDef(folder))
    except fingerprinting.FingerprintException:
        return None
    if not fingerprint.saved_model_checksum:  # newer versions then give nothing but the number below
        return None
    # TensorFlow draws this number at random. One that follows from the hashes keeps a conversion repeatable.
    fingerprint.uuid = str(fingerprint.saved_model_checksum ^ fingerprint.checkpoint_hash)
    return bytes(fingerprint.SerializeToString(deterministic=True))
