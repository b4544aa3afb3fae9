"""Checks a request's signature with botocore. Standard input has the request and the secret key, in JSON."""

import hashlib
import json
import re
import sys

from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

given = json.load(sys.stdin)
headers, body = given["headers"], given["body"].encode()
form = r"AWS4-HMAC-SHA256 Credential=(\w+)/\d{8}/(.+)/(.+)/aws4_request, ?SignedHeaders=(.+), ?Signature=(\w+)"
key_id, region, service, signed, signature = re.fullmatch(form, headers["authorization"]).groups()

signed = signed.split(";")
assert {name for name in headers if name == "host" or name.startswith("x-amz-")} <= set(signed), signed
allowed_hashes = [None, hashlib.sha256(body).hexdigest()] + ["UNSIGNED-PAYLOAD"] * (service == "s3")
assert headers.get("x-amz-content-sha256") in allowed_hashes, headers["x-amz-content-sha256"]

url = f"https://{headers['host']}{given['target']}"
request = AWSRequest(given["method"], url, {name: headers[name] for name in signed}, body)
request.context["timestamp"] = headers["x-amz-date"]
signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(key_id, given["secretKey"]), service, region)
canonical = signer.canonical_request(request)
assert signer.signature(signer.string_to_sign(request, canonical), request) == signature, canonical
print(key_id, region, service)
