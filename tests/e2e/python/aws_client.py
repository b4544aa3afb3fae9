"""aws_client.py ENDPOINT TASK [ARGUMENT]: uses boto3 with nothing configured but the environment."""

import io
import random
import sys

import boto3
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import ClientError

BUCKET = "files"
AWKWARD_KEYS = ["a b", "a+b", "naïve/日本語", "a//b", "a=b&c?d#e", "100%20", "~tilde*(star)!'", "a;b:c@d,e$"]

endpoint, task, *arguments = sys.argv[1:]


def client(service="s3", **settings):
    config = Config(retries={"total_max_attempts": 1}, read_timeout=25, **settings)
    return boto3.client(service, endpoint_url=endpoint, region_name="eu-west-1", config=config)


def read(s3, key):
    return s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()


def prepare():
    s3 = client()
    s3.create_bucket(Bucket=BUCKET)
    s3.put_object(Bucket=BUCKET, Key="welcome", Body=b"hello")


def get(key):
    print(read(client(), key).decode())


def delete(key):
    client().delete_object(Bucket=BUCKET, Key=key)


def presign(version):
    parameters = {"Bucket": BUCKET, "Key": "welcome"}
    print(client(signature_version=version).generate_presigned_url("get_object", parameters))


def awkward_keys(folder):
    s3 = client()
    for name in AWKWARD_KEYS:
        key = f"{folder}/{name}"
        s3.put_object(Bucket=BUCKET, Key=key, Body=name.encode(), Metadata={"note": "two  spaces"})
        assert read(s3, key) == name.encode(), key
        # SeaweedFS merges slashes, once it has checked the signature.
        stored = key.replace("//", "/")
        listed = s3.list_objects_v2(Bucket=BUCKET, Prefix=stored)["Contents"]
        assert [entry["Key"] for entry in listed] == [stored], listed


def uploads(folder):
    """Prints how the client declared the bodies of its uploads."""
    s3, forms = client(), set()

    def note(request, **_):
        form = request.headers["X-Amz-Content-SHA256"].decode()
        forms.add("hashed" if len(form) == 64 else form)

    for operation in ["PutObject", "UploadPart"]:
        s3.meta.events.register(f"before-send.s3.{operation}", note)
    in_parts = TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    for size in [0, 1000, 11 << 20]:
        key, content = f"{folder}/{size}", random.Random(size).randbytes(size)
        s3.upload_fileobj(io.BytesIO(content), BUCKET, key, Config=in_parts)
        assert read(s3, key) == content, key
    assert s3.head_object(Bucket=BUCKET, Key=key)["ETag"].endswith('-3"')
    s3.delete_objects(Bucket=BUCKET, Delete={"Objects": [{"Key": key}]})
    assert s3.list_objects_v2(Bucket=BUCKET, Prefix=key)["KeyCount"] == 0
    print(*sorted(forms))


def publish(message):
    """A form, answered in XML."""
    client("sns").publish(TopicArn="arn:aws:sns:eu-west-1:123456789012:news", Message=message)


def list_tables():
    """JSON both ways."""
    client("dynamodb").list_tables()


def invoke(name):
    """A path with escapes, which every service but S3 signs escaped once more."""
    client("lambda").invoke(FunctionName=name, Qualifier="a b+c", Payload=b"{}")


try:
    globals()[task](*arguments)
except ClientError as error:
    sys.exit(str(error))
