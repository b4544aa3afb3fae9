"""Verifies the delivery on standard input with the Standard Webhooks library, and prints its type."""

import json
import sys

from standardwebhooks import Webhook

delivery = json.load(sys.stdin)
print(Webhook(delivery["key"]).verify(delivery["body"], delivery["headers"])["type"])
