import http.client

from prometheus_client.parser import text_string_to_metric_families


def get(port, path):
    """The status and body from a loopback port; (None, "") if nothing answers."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except (OSError, http.client.HTTPException):
        return None, ""
    finally:
        connection.close()


class Metrics:
    def __init__(self, text):
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def values(self, metric, **labels):
        return [
            s.value for s in self.samples if s.name == metric and labels.items() <= s.labels.items()
        ]

    def value(self, metric, **labels):
        return next(iter(self.values(metric, **labels)), None)
