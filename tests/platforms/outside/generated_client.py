"""Prints the action from a client that openapi-python-client has generated as `generated`."""

import sys

from generated import AuthenticatedClient
from generated.api.default import decide_payments
from generated.models import PaymentsRecord, PaymentsRequest

url, key, amount = sys.argv[1:]
body = PaymentsRequest([PaymentsRecord(amount=float(amount))])
response = decide_payments.sync(client=AuthenticatedClient(url, key), body=body)
print(response.decisions[0].action)
