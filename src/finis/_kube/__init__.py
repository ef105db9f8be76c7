"""The wire: configuration, credentials, requests, discovery and watches."""
