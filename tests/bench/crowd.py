"""Other nodes' pods, written straight into etcd: through the API server, 50,000 take minutes."""

import base64
import http.client
import json
import uuid
from contextlib import closing

from tests.lab.wait import until

_ETCD = ("127.0.0.1", 2379)
_PER_TRANSACTION = 125
_PER_NODE = 100


def add_pods(api, count):
    """They are small, as no agent under measurement should ever get one. Call it in the site's namespace."""
    template = api.create_pod("crowd-0", node="elsewhere-0")
    for key in ("resourceVersion", "managedFields"):
        del template["metadata"][key]

    def put(number):
        metadata = {**template["metadata"], "name": f"crowd-{number}", "uid": str(uuid.uuid4())}
        spec = {**template["spec"], "nodeName": f"elsewhere-{number // _PER_NODE}"}
        texts = {
            "key": f"/registry/pods/default/crowd-{number}",
            "value": json.dumps({**template, "metadata": metadata, "spec": spec}),
        }
        return {"requestPut": {name: base64.b64encode(text.encode()).decode() for name, text in texts.items()}}

    with closing(http.client.HTTPConnection(*_ETCD, timeout=60)) as etcd:
        for first in range(1, count, _PER_TRANSACTION):
            puts = [put(number) for number in range(first, min(first + _PER_TRANSACTION, count))]
            etcd.request("POST", "/v3/kv/txn", json.dumps({"success": puts}))
            answer = etcd.getresponse()
            text = answer.read()
            assert answer.status == 200, text
    last = f"/api/v1/namespaces/default/pods/crowd-{count - 1}?resourceVersion=0"
    until(lambda: api.find(last), "the API server's cache to have the pods", 120, 0.5)


def count_pods(api):
    page = api.request("GET", "/api/v1/pods?limit=1")
    return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)
