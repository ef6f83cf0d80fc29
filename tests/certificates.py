"""Files for Ray's TLS, as its manual has one make them: an authority, and a certificate from it."""

import subprocess


def tls_environment(folder, addresses=(), purposes="serverAuth,clientAuth"):
    """Ray checks that a node's address is among the certificate's."""

    def openssl(*arguments):
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"
        command = ["openssl", "req", "-x509", *key, "-days", "2", *arguments]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    names = ",".join(["DNS:localhost", *(f"IP:{each}" for each in ("127.0.0.1", *addresses))])
    openssl("-subj", "/CN=authority", "-keyout", "ca.key", "-out", "ca.crt")
    openssl(
        *("-subj", "/CN=node", "-keyout", "node.key", "-out", "node.crt"),
        *("-CA", "ca.crt", "-CAkey", "ca.key", "-addext", f"subjectAltName={names}"),
        *("-addext", "basicConstraints=CA:FALSE", "-addext", f"extendedKeyUsage={purposes}"),
    )
    return {
        "RAY_USE_TLS": "1",
        "RAY_TLS_SERVER_CERT": str(folder / "node.crt"),
        "RAY_TLS_SERVER_KEY": str(folder / "node.key"),
        "RAY_TLS_CA_CERT": str(folder / "ca.crt"),
    }
