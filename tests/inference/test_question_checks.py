"""Which written questions are kept, in several scripts."""

import json

import pytest

from macft.inference.questions.checks import Dropped, PassageChecker, SeenQuestions, parse_reply
from macft.inference.questions.text import sentences_of

PASSAGES = {
    "en": "The Tarn Bridge was designed by Ida Voss. It opened in 1931, and cost 1,200,000 dollars. "
    "Omar Haddad repaired the north tower in 1974. Inspections take thirty days. Lorries can't cross at night. "
    "The steel is tested at -15 degrees, and is 2.5 cm thick. Each document is signed by the engineer.",
    "sections": "A season ticket is valid for 12 months.\n\n## Refunds\n\nThey are paid within 14 days.",
    "es": "El puente de Tarn fue diseñado por Ida Voss. Las obras costaron 1.200.000 euros y duraron 3 años.",
    "zh": "塔恩大桥由林薇设计，于1931年通车。检修需要三十天。桥面由钢材制成。",
    "ja": "ターン橋は１９３１年に開通しました。橋の設計者は林薇です。",
    "ko": "타른 다리는 1931년에 개통되었습니다. 다리의 설계자는 김민수입니다.",
    "th": "สะพานทาร์นเปิดใช้ในปี ๒๔๗๔ และสร้างด้วยเหล็กกล้า",
    "hi": "टार्न पुल १९३१ में खुला। यह पुल इस्पात से बना है।",
}


def verdict(language, question, answer, asked_about=0):
    checker = PassageChecker(PASSAGES[language], ["Bridges"])
    try:
        checker.supporting_sentence(parse_reply(json.dumps({"question": question, "answer": answer})), asked_about)
    except Dropped as dropped:
        return dropped.reason
    return "kept"


CASES = [
    ("en", "Who designed the Tarn Bridge?", "Ida Voss", 0, "kept"),
    ("en", "Who designed the Tarn Bridge?", "The Tarn Bridge was designed by IDA VOSS.", 3, "kept"),
    ("en", "Who designed the Tarn Bridge?", "Ida Marsh", 0, "unsupported"),
    ("en", "Who designed the Tarn Bridge?", "Omar Haddad", 2, "unsupported"),
    ("en", "Who designed the Orsk Bridge?", "Ida Voss", 0, "unsupported"),
    ("en", "Who wrote the most famous opera?", "Ida Voss", 0, "unsupported"),
    ("en", "When did the Tarn Bridge open?", "In 1931.", 1, "kept"),
    ("en", "When did the Tarn Bridge open?", "1932", 1, "unsupported"),
    ("en", "When did the Tarn Bridge open?", "1974", 1, "unsupported"),
    ("en", "When did the Tarn Bridge open?", "193", 1, "unsupported"),
    ("en", "Who repaired the north tower in 1975?", "Omar Haddad", 2, "unsupported"),
    ("en", "What did the Tarn Bridge cost?", "1200000 dollars", 1, "kept"),
    ("en", "What did the Tarn Bridge cost?", "200,000 dollars", 1, "unsupported"),
    ("en", "How long does it take to do inspections?", "30 days", 3, "kept"),
    ("en", "How long do inspections take?", "twenty days", 3, "unsupported"),
    ("en", "How long do inspections take?", "thirty weeks", 3, "unsupported"),
    ("en", "How thick is the steel?", "2.5 cm", 5, "kept"),
    ("en", "How thick is the steel?", "5 cm", 5, "unsupported"),
    ("en", "At what temperature is the steel tested?", "−15 degrees", 5, "kept"),
    ("en", "At what temperature is the steel tested?", "15 degrees", 5, "unsupported"),
    ("en", "What is the rule for lorries?", "They cannot cross at night", 4, "kept"),
    ("en", "What did Omar Haddad do?", "He never repaired the north tower in 1974", 2, "unsupported"),
    ("en", "Did Ida Voss design the Tarn Bridge?", "No.", 0, "unsupported"),
    ("en", "Who signs the document?", "the engineer", 6, "kept"),
    ("en", "Which bridge is the Tarn Bridge?", "The Tarn Bridge", 0, "answer_in_question"),
    ("en", "When did it open?", "1931", 1, "needs_passage"),
    ("en", "What did he repair?", "the north tower", 2, "needs_passage"),
    ("en", "Who designed this bridge?", "Ida Voss", 0, "needs_passage"),
    ("en", "According to the text, who designed the Tarn Bridge?", "Ida Voss", 0, "needs_passage"),
    ("en", "Which bridge is the passage about?", "Tarn", 0, "needs_passage"),
    ("en", "Which designer is mentioned?", "Ida Voss", 0, "needs_passage"),
    ("en", "The Tarn Bridge was designed.", "Ida Voss", 0, "malformed"),
    ("en", "Who designed the Tarn Bridge?", " ", 0, "malformed"),
    ("en", "Who designed the Tarn Bridge?", "Ida Voss\ud800", 0, "malformed"),
    ("sections", "How long do refunds take?", "14 days", 1, "kept"),
    ("sections", "How long do refunds take?", "12 months", 0, "unsupported"),
    ("es", "¿Cuánto costaron las obras del puente?", "1 200 000 euros", 1, "kept"),
    ("es", "¿Cuánto duraron las obras del puente?", "4 años", 1, "unsupported"),
    ("es", "Según el texto, ¿quién diseñó el puente?", "Ida Voss", 0, "needs_passage"),
    ("zh", "塔恩大桥是谁设计的？", "林薇", 0, "kept"),
    ("zh", "塔恩大桥是谁设计的？", "王强", 0, "unsupported"),
    ("zh", "塔恩大桥是谁设计的？", "塔恩大桥是林薇设计的。", 0, "kept"),
    ("zh", "塔恩大桥是谁设计的？", "塔恩大桥是王强设计的。", 0, "unsupported"),
    ("zh", "塔恩大桥哪年通车？", "1931年", 0, "kept"),
    ("zh", "塔恩大桥哪年通车？", "1913年", 0, "unsupported"),
    ("zh", "检修需要多少天？", "三十天", 1, "kept"),
    ("zh", "检修需要多少天？", "十三天", 1, "unsupported"),
    ("zh", "本文中的大桥是谁设计的？", "林薇", 0, "needs_passage"),
    ("ja", "ターン橋はいつ開通しましたか。", "1931年", 0, "kept"),
    ("ja", "ターン橋はいつ開通しましたか。", "1932年", 0, "unsupported"),
    ("ko", "타른 다리의 설계자는 누구입니까?", "김민수", 1, "kept"),
    ("ko", "타른 다리의 설계자는 누구입니까?", "박지영", 1, "unsupported"),
    ("th", "สะพานทาร์นสร้างด้วยอะไร", "เหล็กกล้า", 0, "kept"),
    ("th", "สะพานทาร์นสร้างด้วยอะไร", "คอนกรีต", 0, "unsupported"),
    ("th", "สะพานทาร์นเปิดใช้ในปีใด", "2474", 0, "kept"),
    ("hi", "टार्न पुल कब खुला?", "1931 में", 0, "kept"),
    ("hi", "टार्न पुल किससे बना है?", "लकड़ी", 1, "unsupported"),
]


def test_each_question_gets_its_verdict():
    assert [(case, verdict(*case[:-1])) for case in CASES if verdict(*case[:-1]) != case[-1]] == []


def test_a_duplicate_has_the_same_terms_in_any_order_and_case():
    seen = SeenQuestions(["When did the Tarn Bridge open?", "塔恩大桥是谁设计的？"])
    for question in ("when was the tarn bridge opened ?", "The Tarn Bridge opened when?", "塔恩大桥是谁设计的?"):
        with pytest.raises(Dropped):
            seen.add(question)
    for question in ("Where did the Tarn Bridge open?", "When did Pier 3 open?", "When did Pier 4 open?"):
        seen.add(question)


def test_sentences_follow_markdown_and_not_its_line_wrapping():
    passage = (
        "## Fees\n\nDr. J. Voss sets the\nfee at 2.5 euros, e.g. for cars. Buses pay more!\n"
        "- Cars pay less\n- Vans pay most\n\n| Kind | Fee |\n| --- | --- |\n| Car | 3 |\n\n大桥很长。桥面很宽。"
    )
    assert [sentence.text for sentence in sentences_of(passage)] == [
        *("Dr. J. Voss sets the fee at 2.5 euros, e.g. for cars.", "Buses pay more!", "Cars pay less", "Vans pay most"),
        *("| Kind | Fee |", "| Car | 3 |", "大桥很长。", "桥面很宽。"),
    ]
