"""fetch.py LIBRARY URL: posts to URL with nothing configured but the environment, and prints the answer."""

import os
import sys
import urllib.request

import httpx
import requests

library, url = sys.argv[1:]
headers = {"Authorization": f"Bearer {os.environ['API_KEY']}"}

if library == "urllib":
    with urllib.request.urlopen(urllib.request.Request(url, b"hello", headers), timeout=20) as response:
        print(response.read().decode())
elif library == "requests":
    print(requests.post(url, data=b"hello", headers=headers, timeout=20).text)
elif library == "httpx":
    with httpx.Client(http2=True, timeout=20) as client:
        response = client.post(url, content=b"hello", headers=headers)
    assert response.http_version == "HTTP/2", response.http_version
    print(response.text)
else:
    sys.exit(f"unknown library: {library}")
