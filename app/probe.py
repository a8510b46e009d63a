"""The containers' health check, `python -m tokenmill.probe`. It exits with 0 when ready."""

import os
import sys
from http.client import HTTPConnection, HTTPException

if __name__ == "__main__":
    port = os.environ.get("SAGEMAKER_BIND_TO_PORT") or os.environ.get("PORT") or "8080"
    connection = HTTPConnection("127.0.0.1", int(port), timeout=5)
    try:
        connection.request("GET", "/health")
        sys.exit(connection.getresponse().status != 200)
    except (OSError, HTTPException) as error:
        sys.exit(f"no answer on port {port}: {error}")
