"""What today's hosted models do, in both APIs."""

import dataclasses
import json
import socket

import pytest

from teco.llm.address import address_of
from teco.llm.endpoint import MAX_REPLY_BYTES
from teco.llm.prices import price_of
from teco.llm.replies import ToolCall
from teco.llm.settings import ModelSettings, Price, parse_extra_body
from teco.records.errors import InputError, ModelError
from teco.records.run.model_calls import Usage
from tests.agents.fixtures import in_turn
from tests.llm.hosted_server import ACTS, NO_TOOLS_ON_CHAT, OUTPUT_LIMIT, PROMPT, TOOLS, HostedServer
from tests.scripted_server import USAGE, Reply, fails, says, truncated, with_usage

ACTED = (ToolCall("act", {"n": 1}),)
SECRET = "made-up-0123456789"
either_api = pytest.mark.parametrize("api", ["chat", "responses"])


def ask(server, **settings):
    model, exchanges = server.client(**settings)
    return model.ask("step", PROMPT, TOOLS), exchanges


@pytest.mark.parametrize(
    "refusal",
    [
        NO_TOOLS_ON_CHAT,
        fails(404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        fails(404, "This is not a chat model and thus not supported in the v1/chat/completions endpoint."),
        fails(
            400, "The chatCompletion operation does not work with the specified model.", code="OperationNotSupported"
        ),
        Reply("<html>Not found</html>", 404),
    ],
)
def test_a_model_that_refuses_chat_completions_gets_the_responses_api_from_then_on(refusal):
    with HostedServer(lambda call: refusal if call.api == "chat" else ACTS) as server:
        model, exchanges = server.client()
        assert model.ask("first", PROMPT, TOOLS).calls == ACTED
        model.ask("second", PROMPT.followed_by("More."), TOOLS)
    assert [call.api for call in server.requests] == ["chat", "responses", "responses"]
    sent = server.requests[-1]
    assert (sent.body["store"], sent.body["tools"][0]["strict"], sent.body["tool_choice"]) == (False, False, "required")
    assert [message["role"] for message in sent.body["input"]] == ["system", "user"] and sent.limit >= 25_000
    assert exchanges[0].usage == Usage(1000, 400, 100, None)
    assert ask(server, recorded=exchanges)[0].calls == ACTED  # the server has closed


def test_a_gateway_without_the_responses_api_gets_the_tools_in_the_prompt():
    written = says('{"name": "act", "arguments": {"n": 1}}')
    refusal = fails(400, "Function tools are not supported in /v1/chat/completions. Use /v1/responses.")
    with HostedServer(lambda call: refusal if "tools" in call.body else written, apis=["chat"]) as server:
        assert ask(server)[0].calls == ACTED


def test_a_url_that_ends_in_responses_chooses_that_api_and_thinking_is_not_the_answer():
    with HostedServer(lambda call: says("Done.")) as server:
        assert ask(server, base_url=f"{server.url}/responses")[0].text == "Done."
    assert [call.path for call in server.requests] == ["/v1/responses"]


def test_a_failed_response_is_retried_if_the_server_was_at_fault():
    def failed(code):
        return Reply(
            {"object": "response", "status": "failed", "output": [], "error": {"code": code, "message": "No."}}
        )

    with HostedServer(in_turn(failed("server_error"), ACTS, failed("invalid_prompt")), apis=["responses"]) as server:
        assert ask(server)[0].calls == ACTED
        with pytest.raises(ModelError, match="invalid_prompt"):
            ask(server)


@either_api
def test_the_effort_and_extra_fields_are_sent_and_only_the_effort_changes_the_key(api):
    with HostedServer(apis=[api], also_takes=["reasoning"]) as server:
        plain = ask(server)[1][0]
        assert not server.requests[-1].body.keys() & {"reasoning", "reasoning_effort"}
        extra = {"top_p": 0.5, "reasoning": {"summary": "auto"}}
        assert ask(server, extra_body=extra)[1][0].key == plain.key == "a47c04e483fe6ef2f09d5bdfdfb3386f"  # as released
        assert ask(server, extra_body=extra, reasoning_effort="high")[1][0].key != plain.key
    body = server.requests[-1].body
    assert (body["top_p"], body["reasoning"]["summary"]) == (0.5, "auto")
    assert (body["reasoning_effort"] if api == "chat" else body["reasoning"]["effort"]) == "high"


@pytest.mark.parametrize(
    ("settings", "flag"),
    [({"reasoning_effort": "minimal"}, "--reasoning-effort"), ({"extra_body": {"k": 1}}, "--extra")],
)
def test_the_preflight_names_the_option_that_the_model_refuses(settings, flag):
    refusal = fails(400, "Unsupported value: 'reasoning_effort' does not support 'minimal' with this model.")
    with HostedServer(lambda call: refusal) as server, pytest.raises(InputError, match=f"Check {flag}"):
        server.client(**settings)[0].preflight()


@pytest.mark.parametrize(
    ("effort", "extra", "message"),
    [
        ("hgih", "{}", "one of none"),
        (None, f'{{"key": "{SECRET}"', "JSON object"),
        (None, "[1]", "JSON object"),
        (None, '{"top_p": NaN}', "JSON object"),
        (None, '{"max_output_tokens": 99999}', "use --reply-tokens"),
        (None, '{"n": 4}', "one whole reply"),
    ],
)
def test_bad_options_are_refused_without_quoting_secrets(effort, extra, message):
    with pytest.raises(InputError, match=message) as raised:
        ModelSettings("m", reasoning_effort=effort, extra_body=parse_extra_body(extra))
    assert SECRET not in str(raised.value)


@either_api
def test_extra_fields_and_the_query_reach_no_record_or_message(api):
    script = in_turn(says(f"Key {SECRET}-1, query {SECRET}-2."), fails(400, f"Bad {SECRET}-3"))
    extra = {"metadata": {"api_key": f"{SECRET}-1", "note": f"{SECRET}-3"}}
    with HostedServer(script, apis=[api]) as server:
        model, exchanges = server.client(base_url=f"{server.url}?code={SECRET}-2", extra_body=extra)
        model.ask("first", PROMPT, ())
        with pytest.raises(ModelError, match="Bad") as raised:
            model.ask("second", PROMPT, TOOLS)
    assert server.requests[-1].query == {"code": [f"{SECRET}-2"]} and exchanges
    assert SECRET not in str([exchanges, raised.value])


@either_api
@pytest.mark.parametrize("answer", [OUTPUT_LIMIT, Reply({"choices": [{"finish_reason": "length"}]}), truncated(ACTS)])
def test_a_model_that_thinks_until_the_limit_passes_the_preflight_and_keeps_its_limit(api, answer):
    with HostedServer(lambda call: answer, apis=[api]) as server:
        model, exchanges = server.client()
        model.preflight()
        assert model.ask("step", PROMPT, TOOLS).cut_off
    assert [call.limit for call in server.requests if call.api == api] == [16, 32_768]
    assert [exchange.label for exchange in exchanges] == ["preflight", "step"]


def test_a_model_that_was_shut_down_says_so_and_only_lasting_ones_are_suggested():
    dates = {"old": "2026-12-11", "old-too": "2027-01-14", "new": None}
    gone = fails(404, "The model `old` does not exist or you do not have access to it.", code="model_not_found")
    with HostedServer(lambda call: gone, listed=[{"id": n, "shutdown_date": d} for n, d in dates.items()]) as server:
        with pytest.raises(InputError, match=r"shutdown date is 2026-12-11\. It offers new$"):
            server.client(model="old")[0].preflight()
        assert server.client(model="old-too")[0].shutdown_date() == "2027-01-14"


@pytest.mark.parametrize("status", [200, 500])
def test_an_oversized_reply_is_refused_and_not_kept(status):
    with HostedServer(lambda call: Reply(says("x" * MAX_REPLY_BYTES).body, status)) as server:
        model, exchanges = server.client()
        with pytest.raises(ModelError, match="larger than 2 MiB"):
            model.ask("step", PROMPT, TOOLS)
    assert len(server.requests) == 1 and len(str(exchanges)) < 2000


def test_azures_url_keeps_its_version_and_finds_the_responses_api():
    with HostedServer(lambda call: NO_TOOLS_ON_CHAT if call.api == "chat" else ACTS) as server:
        url = server.url.replace("/v1", "/openai/deployments/mine/chat/completions?api-version=2025-04-01-preview")
        assert ask(server, base_url=url, api_key=SECRET)[0].calls == ACTED
    assert [call.path for call in server.requests] == ["/openai/deployments/mine/chat/completions", "/openai/responses"]
    assert server.requests[1].body["model"] == "mine"
    for call in server.requests:
        assert (call.query, call.headers["api-key"]) == ({"api-version": ["2025-04-01-preview"]}, SECRET)


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("/", "/openai/v1"),
        ("/openai/v1/?api-version=preview", "/openai/v1"),
        ("?api-version=2024-10-21", "/openai/deployments/m"),
    ],
)
def test_an_azure_resources_address_is_completed(given, path):
    host = "https://made-up.openai.azure.com"
    assert address_of(ModelSettings("m", host + given)).chat_root == host + path


def billed(usage, api="chat", **settings):
    with HostedServer(lambda call: with_usage(ACTS, usage), apis=[api]) as server:
        return ask(server, **settings)[1][0].usage


@either_api
def test_cache_writes_are_billed_extra(api):
    usage = {**USAGE, "prompt_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 500}}
    expected = pytest.approx((100 * 2 + 400 * 0.1 + 500 * 2.5 + 100 * 10) / 1e6)
    assert billed(usage, api, model="gpt-6.2-sol").dollars == expected
    assert billed(usage, api, price=Price(2, 10, 0.1)) == Usage(1000, 400, 100, expected, cache_write_tokens=500)


@pytest.mark.parametrize(
    ("reported", "model", "dollars"),
    [
        ({"cost": 0}, "scripted", None),
        ({"cost": 0}, "openai/gpt-4.1", 0.0022),
        ({"cost": 0.01, "is_byok": True}, "openai/gpt-4.1", 0.0122),
        ({"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.3}}, "scripted", 0.3),
        ({"cost": 0.3, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.3}}, "scripted", 0.3),
    ],
)
def test_a_gateways_own_fee_is_not_the_whole_cost(reported, model, dollars):
    assert billed(USAGE | reported, model=model).dollars == pytest.approx(dollars)


def test_list_prices_follow_the_host_the_length_and_the_tier_without_a_network(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    local = "http://127.0.0.1:1/v1"
    usual = price_of(ModelSettings("gpt-6.2-sol", local))
    assert price_of(ModelSettings("gpt-6.2-sol", local), 500_000).input > usual.input
    assert price_of(ModelSettings("gpt-6.2-sol", local, extra_body={"service_tier": "priority"})).output > usual.output
    assert price_of(ModelSettings("deepseek-chat", "https://api.deepseek.com/v1"))
    assert price_of(ModelSettings("deepseek-chat", local)) is None


def test_a_reply_that_counts_no_output_is_not_free():
    usage = billed({"prompt_tokens": 10, "completion_tokens": 0}, price=Price(0, 1))
    assert usage.approximate and usage.output_tokens > len(json.dumps({"n": 1})) and usage.dollars


@either_api
def test_an_extra_field_that_names_the_kernel_stays_in_the_reply(api):
    prompt = dataclasses.replace(PROMPT, user="Speed up log_partition.")
    extra = {"prompt_cache_key": "log_partition", "metadata": {"secret": SECRET}}
    refusal = [NO_TOOLS_ON_CHAT] * (api == "responses")
    with HostedServer(in_turn(*refusal, says(f"def log_partition(): {SECRET}"))) as server:
        model, exchanges = server.client(extra_body=extra)
        model.ask("step", prompt, TOOLS)
    assert "def log_partition()" in str(exchanges) and SECRET not in str(exchanges)
