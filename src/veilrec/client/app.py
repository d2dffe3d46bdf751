"""The ClientApp. It answers two messages: who is here, and their reports for a round."""

from collections.abc import Callable

from veilrec.client.clients import Clients
from veilrec.flower import ClientApp, Context, Message
from veilrec.flower.messages import Request, reports_record, roster_record
from veilrec.privacy.query import Query, decode_query
from veilrec.privacy.rounds import read_round


def client_app(
    clients_of: Callable[[Context], Clients], decode: Callable[[bytes], Query] = decode_query
) -> ClientApp:
    app = ClientApp()

    @app.query("roster")
    def roster(message: Message, context: Context) -> Message:
        clients = clients_of(context)
        return Message(roster_record(clients.ids.tolist(), clients.sizes.tolist()), reply_to=message)

    @app.train("sum")
    def report(message: Message, context: Context) -> Message:
        request = Request.read(message.content)
        round_, query = read_round(request.round_json), decode(request.query)
        reports = clients_of(context).reports(round_, query, request.round_key, request.clients)
        return Message(reports_record(reports), reply_to=message)

    return app
