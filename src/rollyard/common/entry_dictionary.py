"""What nearly every entry of `deltas` repeats. As a dictionary for zstd, it makes an entry about 800 bytes smaller.

Stored entries point into these bytes, so they must never change. A field that is not here only takes more room.
"""

import zstandard

_TEXT = (
    b'[[{"kind":"env_step","observation":"action":"reward":"terminated":false,"info":{}},{"kind":"event","name":"data":'
    b'{"type":"function","function":{"name":"description":"parameters":{"type":"object","properties":"required":["'
    b'{"type":"tool_use","id":"input":{"type":"tool_result","tool_use_id":"type":"text","text":"stream":true,'
    b'"input_tokens":"output_tokens":"reasoning_content":"finish_reason":"tool_calls"{"role":"tool","tool_call_id":"'
    b'"tool_calls":[{"id":"call_","type":"function","function":{"name":"","arguments":"{\\"'
    b'[[{"request":{"model":"","messages":null,"tools":null},"response":{"id":"chatcmpl-","object":"chat.completion",'
    b'"created":1,"model":"","choices":[{"index":0,"message":{"role":"assistant","content":null,"refusal":null,'
    b'"annotations":null,"audio":null,"function_call":null,"tool_calls":[],"reasoning":null},"logprobs":null,'
    b'"finish_reason":"stop","stop_reason":null}],"service_tier":null,"system_fingerprint":null,'
    b'"usage":{"prompt_tokens":,"total_tokens":,"completion_tokens":,"prompt_tokens_details":null},'
    b'"prompt_logprobs":null,"kv_transfer_params":null},"dropped_fields":[],"sampling":{"temperature":1.0,"top_p":1.0,'
    b'"top_k":-1,"min_p":0.0,"repetition_penalty":1.0,"presence_penalty":0.0,"frequency_penalty":0.0,"max_tokens":},'
    b'"completion_token_texts":null}],[[0,["request","messages"],"items","",[]],[0,["request","tools"],"items","",[]],'
    b'[0,["response","choices",0,"message","content"],"text","",[512,[0,["completion_token_texts"],"strings","",[512,'
    b'{"role":"system","content":"{"role":"assistant","content":""}{"role":"user","content":"'
    b'[[{"kind":"model_call","dialect":"chat","request":null,"response":null,"dropped_fields":null,"auxiliary":null,'
    b'"status":200,"engine":"vllm","model":"","sampling":null,"image_digests":[],"seconds":0.,"logprobs_kind":"raw",'
    b'"choice":0,"prompt_token_ids":null,"completion_token_ids":null,"completion_token_texts":null,"logprobs":null,'
    b'"routed_experts":null,"policy_version":0,"policy_versions":[],"truncated":false,"break_cause":null,'
    b'"trainable":true,"untrainable_reason":null}],[[0,["prompt_token_ids"],"I","",[512,512,512,512]],'
    b'[0,["completion_token_ids"],"I","",[512]],[0,["logprobs"],"d","",[512,512]]]]'
)

# Being raw, it is no obstacle to reading a frame that was written without it.
DICTIONARY = zstandard.ZstdCompressionDict(_TEXT, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
