"""The helper and the key holder as gRPC services, and the server's side of them."""
