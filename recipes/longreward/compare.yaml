# @package _global_
# LongReward's table: 12 tasks of LongBench and LongBench-Chat, rated by GPT-4o against the references.
#
# Needs model, policies.NAME, data.sources=[LONGBENCH_FOLDER,test_cases.json] and few_shots=few_shots.json.
defaults: [/compare, _self_]

judge: {url: "https://api.openai.com/v1", model: gpt-4o-2024-05-13}
tasks: [narrativeqa, qasper, multifieldqa_en, multifieldqa_zh, hotpotqa, 2wikimqa, musique, dureader,
        gov_report, qmsum, multi_news, vcsum, longbench_chat]
max_length: 65024  # 64,000 tokens of input, and 1,024 new ones.
